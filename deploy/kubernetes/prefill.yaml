apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  # Replace pods without a surge, because an extra pod would have to wait for a spare accelerator.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: prefill}
  template:
    metadata:
      labels: {app: prefill}
    spec:
      # Long enough for the engine's preStop sleep, and then for the engine to exit.
      terminationGracePeriodSeconds: 150
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: join
          image: lockstep
          command:
            - lockstep
            - join
            - --role=prefill
            - --engine=0.0.0.0:8100
            - --proxy=front-doors:30002
          env:
            - name: LOCKSTEP_JOIN_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: cluster-key}}
            - name: LOCKSTEP_JOIN_ENGINE_API_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: engine-key}}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: engine
          image: vllm/vllm-openai
          command:
            - vllm
            - serve
            - $(MODEL)
            - --port=8100
            - --enable-prompt-tokens-details
            # So that streams on /v1/messages, and cuts inside a tool call, can be resumed.
            - --enable-scale-out
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          envFrom:
            - configMapRef: {name: engines}
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: engine-key}}
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8100}
          startupProbe:
            httpGet: {path: /health, port: http}
            # This allows half an hour for the model to load.
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The `join` container deregisters the engine at once. Keep the engine running so that
            # open prefills can finish and decoders can pull their KV.
            preStop: {sleep: {seconds: 120}}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          securityContext:
            # This is the id of the `vllm` user in the image.
            runAsUser: 2000
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
