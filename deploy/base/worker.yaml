# One worker to a pod. `replicas` is left out so that applying this again undoes no scaling.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shardscore
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardscore
        app.kubernetes.io/component: worker
    spec:
      # On SIGTERM a worker finishes its step and leaves. If it is killed first, another takes over.
      terminationGracePeriodSeconds: 600
      containers:
        - name: shardscore
          args: [worker, --count, "1", --device, cpu, --metrics, "0.0.0.0:9100"]
          # A worker sizes its threads and its memory budget by the limits.
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              cpu: "4"
              memory: 8Gi
