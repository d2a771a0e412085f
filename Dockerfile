# One image for the operator, the sidecar, merge Jobs and embedding servers. It holds no torch.
ARG BASE=python:3.14-slim
FROM ${BASE}
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# Dependencies get a layer of their own, which a change to the source leaves cached.
COPY pyproject.toml /src/
RUN python -c 'import tomllib; p = tomllib.load(open("/src/pyproject.toml", "rb"))["project"]; \
extras = p["optional-dependencies"]; \
print(*p["dependencies"], *extras["operator"], *extras["serve"], sep="\n")' > /src/requirements.txt \
    && pip install --requirement /src/requirements.txt

COPY . /src/
RUN pip install --no-deps /src

# A number, so that the kubelet can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["deltadeck"]
