# The base, with KEDA scaling the workers on the backlog. It needs KEDA and Prometheus installed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardscore

resources:
  - ../base # Or ../gpu.
  - scaled-object.yaml
