apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  namespace: shardscore
spec:
  strategy:
    rollingUpdate: # A new pod may need the GPU that an old one holds.
      maxSurge: 0
      maxUnavailable: 25%
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: shardscore
          image: shardscore-gpu
          args: [worker, --count, "1", --device, gpu, --metrics, "0.0.0.0:9100"]
          resources:
            limits:
              nvidia.com/gpu: "1"
