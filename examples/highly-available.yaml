# Outlasts the loss of any one pod, and cannot be deleted by mistake.
apiVersion: berth.dev/v1alpha1
kind: TenantCluster
metadata: {name: production}
spec:
  replicas: 2
  deletion: {protected: true}
  storage:
    etcd:
      members: 3
      volume: {claim: {size: 8Gi}}
  controlPlane:
    apiServer:
      resources: {requests: {cpu: 100m, memory: 512Mi}}
    audit: {}
  monitoring: {enabled: true}
