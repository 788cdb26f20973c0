apiVersion: apps/v1
kind: Deployment
metadata:
  name: counter
spec:
  template:
    spec:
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
      volumes:
        - name: socket
          hostPath: null
          emptyDir: {}
        - name: memory
          emptyDir: { medium: Memory, sizeLimit: 1280Mi }
