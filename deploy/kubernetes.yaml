# Checked against the service's settings and routes, but never run on a cluster. See docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pointserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: pointserve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pointserve}
    spec:
      automountServiceAccountToken: false
      # Service links would set POINTSERVE_PORT to "tcp://...", after the Service below.
      enableServiceLinks: false
      # Longer than the preStop sleep, the drain and the exit together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pointserve
          image: pointserve:0.1.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: POINTSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: pointserve, key: api-key}
            # Replicas must share one key, so a pod without it fails instead of generating its own.
            - {name: POINTSERVE_GENERATE_API_KEY, value: "false"}
            # The models to serve, as NAME=module:attribute, separated by commas. See docs/models.md.
            - {name: POINTSERVE_MODEL, value: ""}
          # The service sizes its threads and its memory budgets to these limits.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # Five minutes allow for a node on which the kernels must be compiled.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # Requests arrive until every node has removed this pod from its endpoints.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: Service
metadata:
  name: pointserve
spec:
  selector: {app.kubernetes.io/name: pointserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
