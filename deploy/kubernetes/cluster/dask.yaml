apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemm-scheduler
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: gemm-scheduler }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gemm-scheduler, gemm-cluster: member }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: dask
          image: gemm-service
          command: [dask, scheduler, --no-dashboard]
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /data }
      volumes:
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: gemm-scheduler
spec:
  selector: { app.kubernetes.io/name: gemm-scheduler }
  ports:
    - { name: dask, port: 8786 }
---
# A worker takes its threads and its memory limit from the container's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemm-worker
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: gemm-worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: gemm-worker, gemm-cluster: member }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: dask
          image: gemm-service
          command: [dask, worker, "tcp://gemm-scheduler:8786", --no-dashboard, --no-nanny]
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { cpu: "4", memory: 16Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /data }
      volumes:
        - { name: scratch, emptyDir: {} }
