apiVersion: apps/v1
kind: Deployment
metadata:
  name: front-door
spec:
  replicas: 2
  # A new PD proxy is ready as soon as its first nodes have registered. This wait gives the other
  # nodes time to find it as their DNS caches expire.
  minReadySeconds: 40
  selector:
    matchLabels: {app: front-door}
  template:
    metadata:
      labels: {app: front-door}
    spec:
      # Longer than the proxy's --drain-timeout.
      terminationGracePeriodSeconds: 320
      # With service links, a Service named lockstep-pd would set LOCKSTEP_PD_PORT to a URL, which
      # the proxy would read as its --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: front-door}
      containers:
        - name: pd-proxy
          image: lockstep
          command:
            - pd-proxy
            - --config=/etc/lockstep/pd-proxy.yaml
            - --state-dir=/state
            # The Service goes on sending connections to a pod for a while after its deletion.
            - --drain-delay=10
          env:
            - name: LOCKSTEP_PD_API_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: api-key}}
            - name: LOCKSTEP_PD_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: admin-key}}
            - name: LOCKSTEP_PD_METRICS_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: metrics-key, optional: true}}
            - name: LOCKSTEP_PD_CLUSTER_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: cluster-key}}
            - name: LOCKSTEP_PD_ENGINE_API_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: engine-key}}
            - name: STORE_PASSWORD
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: store-password}}
            - name: LOCKSTEP_PD_SHARED_STATE
              value: valkey://:$(STORE_PASSWORD)@valkey:6379
          ports:
            - {name: http, containerPort: 10001}
            - {name: register, containerPort: 30002}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          resources:
            # There is no CPU limit, because throttling would pause every stream at once.
            requests: {cpu: "1", memory: 1Gi}
          volumeMounts:
            # The kubelet never updates a file that is mounted with `subPath`.
            - {name: config, mountPath: /etc/lockstep, readOnly: true}
            - {name: state, mountPath: /state}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: reloader
          image: lockstep
          command: [python, /scripts/reloader.py, /etc/lockstep/pd-proxy.yaml, "10001"]
          env:
            - name: LOCKSTEP_PD_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: lockstep-keys, key: admin-key}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/lockstep, readOnly: true}
            - {name: scripts, mountPath: /scripts, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        # The kubelet replaces a volume's files together, so the reloader notices new keys too.
        - name: config
          projected:
            sources:
              - configMap: {name: front-door}
              - secret: {name: tenant-keys, optional: true}
        - {name: scripts, configMap: {name: reloader}}
        - {name: state, emptyDir: {}}
---
# The Service that clients send their requests to.
apiVersion: v1
kind: Service
metadata:
  name: front-door
spec:
  selector: {app: front-door}
  ports:
    - {name: http, port: 10001, targetPort: http}
---
# A headless Service, whose DNS name gives the nodes and Prometheus the address of every PD proxy.
apiVersion: v1
kind: Service
metadata:
  name: front-doors
spec:
  clusterIP: None
  # A PD proxy becomes ready only after nodes have registered, so nodes must find it before that.
  publishNotReadyAddresses: true
  selector: {app: front-door}
  ports:
    - {name: http, port: 10001, targetPort: http}
    - {name: register, port: 30002, targetPort: register}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: front-door
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: front-door}
