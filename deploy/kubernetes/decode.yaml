apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  # A surge would wait for spare accelerators.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: decode}
  template:
    metadata:
      labels: {app: decode}
    spec:
      # --drain-timeout, then the engine's exit.
      terminationGracePeriodSeconds: 330
      # A Service named lockstep-dp would set LOCKSTEP_DP_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # As a sidecar, the engine is stopped only after the proxy has drained and exited.
        # It listens on loopback, so the proxy's /health stands in for its probes.
        - name: engine
          restartPolicy: Always
          image: vllm/vllm-openai
          command:
            - vllm
            - serve
            - $(MODEL)
            - --host=127.0.0.1
            - --port=8200
            - --data-parallel-size=2
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          envFrom:
            - configMapRef: {name: engines}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          securityContext:
            # The image's `vllm` user.
            runAsUser: 2000
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: dp-proxy
          image: lockstep
          command:
            - dp-proxy
            - --pd-proxy=front-doors:30002
            - --rank=127.0.0.1:8200,dp=2
            - --link-port=30007
            - --group-port=30008
            # No one outside the pod may register as a rank.
            - --allow-network=127.0.0.1
            - --state-dir=/state
            - --log-format=json
          env:
            - name: LOCKSTEP_DP_API_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: engine-key}}
            - name: LOCKSTEP_DP_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: admin-key}}
            - name: LOCKSTEP_DP_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: cluster-key}}
          ports:
            - {name: http, containerPort: 10004}
            - {name: link, containerPort: 30007}
            - {name: group, containerPort: 30008}
          # Front doors go by heartbeats. This paces a rolling update.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          resources:
            # No CPU limit: throttling would pause every stream at once.
            requests: {cpu: "1", memory: 512Mi}
          volumeMounts:
            - {name: state, mountPath: /state}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: state, emptyDir: {}}
---
# For Prometheus: one name with every DP proxy's address.
apiVersion: v1
kind: Service
metadata:
  name: decode-nodes
spec:
  clusterIP: None
  # The node that is not ready is the one to look at.
  publishNotReadyAddresses: true
  selector: {app: decode}
  ports:
    - {name: http, port: 10004, targetPort: http}
