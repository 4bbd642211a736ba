apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, dask.yaml, private.yaml]
patches:
  - path: server.yaml
images:
  - { name: gemm-service, newTag: 0.1.0 }
