# Redis, one supervisor and CPU workers. docs/deploy.md says how to make the Secret that they need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardscore

# Set this to the image that you built from the Dockerfile.
images:
  - name: shardscore
    newName: registry.example.com/shardscore
    newTag: cpu

# Set these to your bucket and region. Any other SHARDSCORE_* or AWS_* variable may go here too.
configMapGenerator:
  - name: settings
    literals:
      - SHARDSCORE_STORE=s3://my-bucket/scores
      - AWS_REGION=us-east-1
      - SHARDSCORE_CACHE_GB=20
      - SHARDSCORE_LOG_FORMAT=json

resources:
  - namespace.yaml
  - redis.yaml
  - supervisor.yaml
  - worker.yaml

patches:
  - path: common-pod.yaml
    target:
      kind: Deployment
      name: supervisor|worker
