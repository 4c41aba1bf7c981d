apiVersion: v1
kind: Namespace
metadata:
  name: trunkline
  labels:
    pod-security.kubernetes.io/enforce: restricted
