apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensord
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: tensord }
  # Never two on one node: the second would find the socket taken.
  updateStrategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tensord }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7412"
    spec:
      automountServiceAccountToken: false
      # The daemon first finishes its writes to disk. Raise this with the memory limit.
      terminationGracePeriodSeconds: 120
      # Nodes with GPUs often keep other pods off with this taint, and their workers need a daemon.
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      # Nodes with this label get the daemon of ../gpu instead.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{ key: tensord-gpu, operator: NotIn, values: ["true"] }]
      securityContext:
        runAsUser: 7411
        runAsGroup: 7411
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # The kubelet makes these folders for root, and lets everyone list them.
        - name: prepare
          image: tensord
          command:
            - sh
            - -ec
            - |
              chown tensord:tensord /run/tensord /dev/shm /var/lib/tensord
              chmod 0700 /var/lib/tensord
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          volumeMounts:
            - { name: socket, mountPath: /run/tensord }
            - { name: memory, mountPath: /dev/shm }
            - { name: data, mountPath: /var/lib/tensord }
      containers:
        - name: tensord
          image: tensord
          command: [tensord, --config, /etc/tensord/tensord.toml]
          ports:
            - { name: metrics, containerPort: 7412 }
          resources:
            requests: { cpu: 100m, memory: 5Gi }
            limits: { memory: 5Gi }
          readinessProbe:
            exec: { command: [tensorctl, status] }
            timeoutSeconds: 15
          livenessProbe:
            exec: { command: [tensorctl, status] }
            periodSeconds: 20
            timeoutSeconds: 15
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/tensord }
            - { name: memory, mountPath: /dev/shm }
            - { name: data, mountPath: /var/lib/tensord }
            - { name: config, mountPath: /etc/tensord, readOnly: true }
      volumes:
        - name: socket
          hostPath: { path: /run/tensord, type: DirectoryOrCreate }
        # On the node, so that the tensors outlast the pod.
        - name: memory
          hostPath: { path: /dev/shm/tensord-node, type: DirectoryOrCreate }
        # For the bundles that persist. They outlast the node's reboot, but no other node has them.
        - name: data
          hostPath: { path: /var/lib/tensord, type: DirectoryOrCreate }
        - name: config
          configMap: { name: tensord }
