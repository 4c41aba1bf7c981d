# Nothing reaches a pod of this namespace, but by the policies that follow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
# The edge demands its API key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: anyone-to-edge
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: edge }
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8750 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: edge-to-services
spec:
  podSelector:
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [toolbroker, inference, postgres] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: edge }
      ports: [{ port: 8751 }, { port: 8752 }, { port: 5432 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: monitoring-to-metrics
spec:
  podSelector:
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [toolbroker, inference] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 9750 }]
---
# A model steers the MCP servers. They may go anywhere but to link-local addresses, where a cloud keeps
# the node's credentials.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolbroker-out
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: toolbroker }
  policyTypes: [Egress]
  egress:
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
    - to:
        - namespaceSelector: {}
        - ipBlock: { cidr: 0.0.0.0/0, except: [169.254.0.0/16] }
