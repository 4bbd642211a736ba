# Dask's ports run whatever code they are sent, so only the cluster's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gemm-dask
spec:
  podSelector:
    matchExpressions:
      - { key: app.kubernetes.io/name, operator: In, values: [gemm-scheduler, gemm-worker] }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { gemm-cluster: member }
