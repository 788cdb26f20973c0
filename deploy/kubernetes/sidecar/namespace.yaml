apiVersion: v1
kind: Namespace
metadata:
  name: tensord-sidecar
  labels:
    pod-security.kubernetes.io/enforce: restricted
