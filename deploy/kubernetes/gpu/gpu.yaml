apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemm
spec:
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          resources:
            requests: { memory: 16Gi }
            limits: { memory: 16Gi, nvidia.com/gpu: 1 }
