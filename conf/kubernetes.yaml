# A cluster run by Dask's operator, and two drivers, of which one stands by. This has not been run on Kubernetes.
# The image has the job and dask-dstream[s3,ui]. The secret has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: orders
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: registry.example.com/orders:1
          command: [dask, scheduler]
          ports: [{name: tcp-comm, containerPort: 8786}, {name: http-dashboard, containerPort: 8787}]
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: orders, dask.org/component: scheduler}
      ports: [{name: tcp-comm, port: 8786, targetPort: tcp-comm}]
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: registry.example.com/orders:1
          command: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "2", --memory-limit, 7GiB]
          envFrom: [{secretRef: {name: orders-s3}}]
          resources:
            # The disk is for the cache of state: dstream.state-cache-size.
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
            limits: {memory: 8Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-driver
spec:
  replicas: 2
  selector:
    matchLabels: {app: orders-driver}
  template:
    metadata:
      labels: {app: orders-driver}
    spec:
      # Longer than a batch, so that a driver commits it and hands over at once.
      terminationGracePeriodSeconds: 120
      containers:
        - name: driver
          image: registry.example.com/orders:1
          command: [dstream, run, /app/job.py, --standby]
          args:
            - --scheduler=tcp://orders-scheduler:8786
            - --checkpoint=s3://example-bucket/checkpoints/orders
            - --ui=0.0.0.0:4040  # It shows rejected rows to whatever can reach the pod.
          envFrom: [{secretRef: {name: orders-s3}}]
          # No liveness probe: a driver that cannot go on exits by itself, and a restart does not end an outage.
          readinessProbe:
            httpGet: {path: "/health?ok=running,idle,behind,standby", port: 4040}
