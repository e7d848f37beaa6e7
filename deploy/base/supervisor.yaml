# It scores nothing. It keeps recovery, schedules and the backlog metric going at zero workers.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: supervisor
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: shardscore
      app.kubernetes.io/component: supervisor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardscore
        app.kubernetes.io/component: supervisor
    spec:
      containers:
        - name: shardscore
          args: [worker, --count, "0", --device, cpu, --metrics, "0.0.0.0:9100"]
          resources:
            requests:
              cpu: 500m
              memory: 2Gi # A schedule's input is read and sharded here.
            limits:
              memory: 2Gi
