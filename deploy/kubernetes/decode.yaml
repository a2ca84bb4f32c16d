apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  # Replace pods without a surge, because an extra pod would have to wait for spare accelerators.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: decode}
  template:
    metadata:
      labels: {app: decode}
    spec:
      # Long enough for the DP proxy's --drain-timeout, and then for the engine to exit.
      terminationGracePeriodSeconds: 330
      # With service links, a Service named lockstep-dp would set LOCKSTEP_DP_PORT to a URL, which
      # the proxy would read as its --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The engine is a sidecar container, so it is stopped only after the proxy has drained and
        # exited. It listens on loopback, where Kubernetes cannot probe it, so the proxy's /health
        # reports the engine's health instead.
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
            # This is the id of the `vllm` user in the image.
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
            # The DP ranks of a dense model share no collective. Remove this flag for a
            # mixture-of-experts model, whose ranks do.
            - --independent
            - --link-port=30007
            - --group-port=30008
            - --state-dir=/state
            - --log-format=json
          env:
            - name: LOCKSTEP_DP_API_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: engine-key}}
            - name: LOCKSTEP_DP_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: admin-key}}
            - name: LOCKSTEP_DP_METRICS_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: metrics-key, optional: true}}
            - name: LOCKSTEP_DP_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: cluster-key}}
          ports:
            - {name: http, containerPort: 10004}
            - {name: link, containerPort: 30007}
            - {name: group, containerPort: 30008}
          # PD proxies route by heartbeats, not by this probe. The probe makes a rolling update wait
          # until each new pod can serve.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          resources:
            # There is no CPU limit, because throttling would pause every stream at once.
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
# A headless Service, whose DNS name gives Prometheus the address of every DP proxy.
apiVersion: v1
kind: Service
metadata:
  name: decode-nodes
spec:
  clusterIP: None
  # Scrape pods that are not ready too, because their metrics show what is wrong.
  publishNotReadyAddresses: true
  selector: {app: decode}
  ports:
    - {name: http, port: 10004, targetPort: http}
