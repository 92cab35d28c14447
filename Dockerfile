# The sidecar, and `check`, which the chart runs before a pod starts. EXTRAS names further commands:
# [verify] is for the audit in the chart's notes, and [standin] is the stand-in engine. With neither, the image is smallest.
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
ARG EXTRAS=[verify]
COPY . /src
RUN python3 -m venv /opt/saltgate \
 && extras=$(echo "check${EXTRAS}" | tr '[' , | tr -d ']') \
 && /opt/saltgate/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[${extras}]" \
 && /opt/saltgate/bin/pip uninstall --yes setuptools pip

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/saltgate /opt/saltgate
# A new volume takes its owner from these.
RUN install -d -o 10001 -g 10001 -m 700 /run/saltgate /var/lib/saltgate /etc/saltgate/tls /var/cache/stand-in
USER 10001:10001
ENV PATH=/opt/saltgate/bin:$PATH \
    SALTGATE_LISTEN=unix:/run/saltgate/sidecar.sock \
    SALTGATE_ADMIN=0.0.0.0:9464
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:9464'); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["saltgate"]
CMD ["serve"]
