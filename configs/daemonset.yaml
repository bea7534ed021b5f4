# One tuner daemon on each GPU node, all on one PostgreSQL. docs/fleet.md explains it.
#
#   kubectl create secret generic tuner-database --from-file=url=FILE_WITH_THE_URL
#   kubectl apply -f daemonset.yaml                # after setting the image
#
# A server's pod mounts the same two folders at the same paths, sets TUNER_HOME and
# TRITON_CACHE_DIR as here, and runs as the same user. It does not need the secret.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tuner
spec:
  selector:
    matchLabels: {app: tuner}
  template:
    metadata:
      labels: {app: tuner}
    spec:
      nodeSelector:
        tuner: enabled
      tolerations:
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      containers:
        - name: tuner
          # Your server's own image, with triton-tuner[postgres]: winners are stored by Triton build.
          image: your-server-image
          command: [tuner, daemon, start, --foreground]
          env:
            - {name: TUNER_HOME, value: /var/lib/tuner}
            - {name: TRITON_CACHE_DIR, value: /var/cache/triton}
            - name: TUNER_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: tuner-database, key: url}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          # It requests no GPU, which would take one from the servers, and so needs this to open
          # /dev/kfd and /dev/dri. With NVIDIA's container runtime, the variable above is enough.
          securityContext:
            privileged: true
          # `tuner health` waits for the daemon's next heartbeat, which stops when it is stuck.
          # A start may migrate a large database, and gets ten minutes.
          startupProbe:
            exec: {command: [tuner, health]}
            periodSeconds: 10
            timeoutSeconds: 30
            failureThreshold: 60
          livenessProbe:
            exec: {command: [tuner, health]}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 3
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            # The number of compile workers follows the CPU limit.
            limits: {cpu: "8", memory: 16Gi}
          volumeMounts:
            - {name: home, mountPath: /var/lib/tuner}
            - {name: triton-cache, mountPath: /var/cache/triton}
      volumes:
        - name: home
          hostPath: {path: /var/lib/tuner, type: DirectoryOrCreate}
        - name: triton-cache
          hostPath: {path: /var/cache/triton, type: DirectoryOrCreate}
