# docs/deployment.md says how to apply this, and what to change first.
apiVersion: v1
kind: Service
metadata:
  name: relight
  labels: {app: relight}
spec:
  selector: {app: relight}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# A journal serves one process at a time, so each pod has a volume of its own, and its successor gets the same one.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: relight
spec:
  serviceName: relight
  replicas: 1
  selector:
    matchLabels: {app: relight}
  template:
    metadata:
      labels: {app: relight}
    spec:
      # This covers the wait before the stop, --shutdown-timeout, and the exit.
      terminationGracePeriodSeconds: 180
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Otherwise each start would open the journal to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: relight
          image: registry.example/relight:0.1.0
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --state-dir=/var/lib/relight/state
            - --shutdown-timeout=120
            - --log-format=json
          env:
            - name: RELIGHT_API_KEY
              valueFrom:
                secretKeyRef: {name: relight, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: relight, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          # The port opens once the model is loaded. Downloading and compiling get an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          # /health stays 200 while an engine is replaced, so a recovery trips neither of these.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 15
          lifecycle:
            # After SIGTERM new requests get a 503, so the load balancer needs time to drop this pod first.
            preStop:
              exec: {command: [sleep, "15"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/relight}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: tmp
          emptyDir: {}
        # NCCL needs more than the default 64 MiB here, once an engine has several GPUs.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
