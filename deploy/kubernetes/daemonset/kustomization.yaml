# One daemon on each node: kubectl apply -k deploy/kubernetes/daemonset
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensord
resources: [namespace.yaml, daemonset.yaml]
configMapGenerator:
  - name: tensord
    files: [tensord.toml]
# Build deploy/docker/Dockerfile, push it where your nodes can pull it, and put that name here.
images:
  - { name: tensord, newName: tensord, newTag: 0.1.0 }
