apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - volume.yaml
labels:
  - pairs:
      app.kubernetes.io/name: gemm-service
    includeSelectors: true
