# Mutual TLS between scheduler, workers and driver. Give the same file to all three: DASK_CONFIG=tls.yaml in the
# environment, or --conf for the driver. Each reads only its own key. Addresses then begin with tls://.
distributed:
  comm:
    require-encryption: true
    default-scheme: tls
    tls:
      # Whoever has a certificate from this authority can run any code on the cluster, so use one of its own.
      ca-file: certs/ca.pem
      scheduler: {cert: certs/scheduler.pem, key: certs/scheduler.key}
      worker: {cert: certs/worker.pem, key: certs/worker.key}
      client: {cert: certs/driver.pem, key: certs/driver.key}
