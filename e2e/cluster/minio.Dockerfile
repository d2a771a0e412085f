ARG BASE=python:3.14-slim
FROM ${BASE}
COPY minio /usr/local/bin/minio
ENTRYPOINT ["minio"]
