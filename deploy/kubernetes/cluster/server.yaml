apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemm
spec:
  template:
    metadata:
      labels: { gemm-cluster: member }
    spec:
      containers:
        - name: server
          env:
            - { name: GEMM_CLUSTER, value: "tcp://gemm-scheduler:8786" }
