apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gemm-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
