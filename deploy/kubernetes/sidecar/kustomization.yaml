# The example workload with a daemon in each pod, for clusters that forbid hostPath. The tensors
# outlast the daemon's container, but not the pod. It needs Kubernetes 1.29.
#   kubectl apply -k deploy/kubernetes/sidecar
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensord-sidecar
resources: [namespace.yaml, ../workload]
patches:
  - path: sidecar.yaml
images:
  - { name: tensord, newName: tensord, newTag: 0.1.0 }
