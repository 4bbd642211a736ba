apiVersion: apps/v1
kind: Deployment
metadata:
  name: gemm
spec:
  replicas: 1
  strategy:
    type: Recreate # The old pod must let go of the volume, and of a GPU, first.
  template:
    spec:
      # Links would set GEMM_PORT to tcp://..., after the Service's name.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: gemm-service:0.1.0
          ports:
            - name: http
              containerPort: 8000
          env:
            - name: GEMM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: gemm
                  key: api-key
            - name: GEMM_STOP_NOTICE_SECONDS # For the Service to take the pod off its list.
              value: "5"
            - name: GEMM_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: limits.cpu
          # Whole CPUs, with requests equal to limits, let a static CPU manager pin the threads.
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          # A first start compiles and calibrates: allow it five minutes.
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: gemm-data
