apiVersion: v1
kind: Namespace
metadata:
  name: shardscore
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# To reach S3 without keys in the Secret, bind this account to a cloud role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardscore
automountServiceAccountToken: false
