apiVersion: apps/v1
kind: Deployment
metadata:
  name: counter
spec:
  template:
    spec:
      # For the workers to end, and then for the daemon to finish its writes to disk.
      terminationGracePeriodSeconds: 120
      initContainers:
        # With this restart policy it starts before the workers, and stops after them.
        - name: tensord
          image: tensord
          restartPolicy: Always
          command: [tensord, --group, tensord, --memory-limit, 1GiB]
          resources:
            requests: { cpu: 100m, memory: 1536Mi }
            limits: { memory: 1536Mi }
          startupProbe:
            exec: { command: [tensorctl, status] }
            periodSeconds: 1
            timeoutSeconds: 15
            failureThreshold: 30
          securityContext:
            runAsUser: 7411
            runAsGroup: 7411
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: socket, mountPath: /run/tensord }
            - { name: memory, mountPath: /dev/shm }
            - { name: data, mountPath: /var/lib/tensord }
      volumes:
        - name: socket
          hostPath: null
          emptyDir: {}
        - name: memory
          emptyDir: { medium: Memory, sizeLimit: 1280Mi }
        # For the bundles that persist. They outlast the node's reboot, but not the pod: for that,
        # use a StatefulSet with a claim of this name for each pod, and fsGroup 7411.
        - name: data
          emptyDir: {}
