# The store through which the PD proxies act as one. It saves nothing, because they refill it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: valkey
spec:
  # There must never be two, or the PD proxies of one would not hear those of the other.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: valkey}
  template:
    metadata:
      labels: {app: valkey}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey
          command: [valkey-server, --save, "", --requirepass, $(STORE_PASSWORD)]
          env:
            - name: STORE_PASSWORD
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: store-password}}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            requests: {cpu: 200m, memory: 128Mi}
          securityContext:
            runAsUser: 999
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  selector: {app: valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
