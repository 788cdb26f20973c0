# The workers on a node share one counter. Any image will do, given the volume and the group.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: counter
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: counter }
  template:
    metadata:
      labels: { app.kubernetes.io/name: counter }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        supplementalGroups: [7411]
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: tensord
          command:
            - sh
            - -c
            - |
              # A container's first process would ignore SIGTERM, and use up a sidecar's time to stop.
              trap 'exit 0' TERM
              # A call waits for a daemon that is being replaced. If that takes too long, try again.
              while true; do
                tensorctl create counter --shape 1 --dtype int64 --exist-ok &&
                  tensorctl op counter add_ 1 && tensorctl cat counter
                sleep 1
              done
          env:
            - { name: TENSORD_SOCKET, value: /run/tensord/tensord.sock }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/tensord, readOnly: true }
      volumes:
        # The folder, and not the socket, which each start of the daemon makes anew.
        - name: socket
          hostPath: { path: /run/tensord, type: Directory }
