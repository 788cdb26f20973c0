# Workers that use their node's daemon: kubectl apply -k deploy/kubernetes/workload
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensord
resources: [deployment.yaml]
images:
  - { name: tensord, newName: tensord, newTag: 0.1.0 }
