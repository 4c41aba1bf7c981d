# docs/kubernetes.md says which secret to make first, and how to name your images.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: trunkline
resources:
  - namespace.yaml
  - edge.yaml
  - toolbroker.yaml
  - inference.yaml
  - autoscaling.yaml
  - postgres.yaml
  - network-policy.yaml
# Its name gets a digest, so a changed file restarts the pods.
configMapGenerator:
  - name: config
    files: [trunkline.toml]
images:
  - { name: trunkline-edge, newName: registry.example/trunkline-edge, newTag: 0.2.0 }
  - { name: trunkline-toolbroker, newName: registry.example/trunkline-toolbroker, newTag: 0.2.0 }
  - { name: trunkline-inference, newName: registry.example/trunkline-inference, newTag: 0.2.0 }
