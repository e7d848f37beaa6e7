apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 100
  pollingInterval: 10
  cooldownPeriod: 300
  triggers:
    - type: prometheus
      metadata:
        # Set this to the Prometheus that scrapes these pods.
        serverAddress: http://prometheus.monitoring.svc:9090
        # Every pod reports the whole fleet's backlog, so take the largest rather than the sum.
        query: max(shardscore_backlog_seconds{namespace="shardscore"})
        # One worker for each minute of work.
        threshold: "60"
        # A missing metric means that the backlog is unknown, not that it is empty.
        ignoreNullValues: "false"
