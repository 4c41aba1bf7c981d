apiVersion: v1
kind: Service
metadata:
  name: toolbroker
spec:
  selector: { app.kubernetes.io/name: toolbroker }
  ports: [{ name: grpc, port: 8751 }]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: toolbroker
spec:
  # The waiting approvals, the OAuth tokens and the MCP servers' own state are this one pod's.
  replicas: 1
  serviceName: toolbroker
  selector:
    matchLabels: { app.kubernetes.io/name: toolbroker }
  template:
    metadata:
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9750" }
      labels: { app.kubernetes.io/name: toolbroker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Makes the pause container process 1, which reaps orphans and leaves SIGTERM its default meaning.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      # Running calls have 25 s to finish.
      terminationGracePeriodSeconds: 35
      containers:
        - name: toolbroker
          image: trunkline-toolbroker
          args:
            - --config=/etc/trunkline/trunkline.toml
            - --listen=0.0.0.0:8751
            - --metrics-port=9750
          ports: [{ name: grpc, containerPort: 8751 }, { name: metrics, containerPort: 9750 }]
          # As a variable, which the toolbroker hides from its MCP servers. They could read a mounted file.
          env:
            - { name: TRUNKLINE_LOG_FORMAT, value: json }
            - name: TRUNKLINE_SERVICE_SECRET
              valueFrom: { secretKeyRef: { name: trunkline, key: service-secret } }
          envFrom: [{ secretRef: { name: toolbroker-env, optional: true } }]
          startupProbe:
            grpc: { port: 8751 }
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            grpc: { port: 8751 }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 8751 }
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/trunkline, readOnly: true }
            - { name: home, mountPath: /home/trunkline }
            - { name: tmp, mountPath: /tmp }
            - { name: workspace, mountPath: /workspace }
      volumes:
        - { name: config, configMap: { name: config } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: home }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 5Gi } }
    - metadata: { name: workspace }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 10Gi } }
