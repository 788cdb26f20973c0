apiVersion: v1
kind: Namespace
metadata:
  name: tensord
  labels:
    pod-security.kubernetes.io/enforce: privileged # The other levels forbid hostPath.
