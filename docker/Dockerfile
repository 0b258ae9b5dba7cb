# Any Debian or Ubuntu image whose python3 is 3.14 or newer. PyTorch's wheels carry their own CUDA
# libraries, so a GPU needs no CUDA base image.
ARG BASE=docker.io/library/ubuntu:26.04

FROM ${BASE} AS system
# git is for DVC and lineage; g++ and Python's headers are for torch.compile.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ git python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 10001 --user-group --create-home warplab \
    && chmod 1777 /home/warplab \
    && install --directory --owner warplab --group warplab /project /artifacts
# USER and a world-writable HOME let the image run as a uid that /etc/passwd lacks.
ENV PATH=/opt/venv/bin:$PATH \
    USER=warplab \
    HOME=/home/warplab \
    PYTHONUNBUFFERED=1 \
    PIP_NO_CACHE_DIR=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    DVC_NO_ANALYTICS=1

# A separate stage, so that the dependencies are reinstalled only when they change.
FROM system AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; \
project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
extras = project['optional-dependencies']; \
print(*project['dependencies'], *extras['heic'], *extras['onnx'], *extras['team'], sep='\n')" > /requirements.txt

FROM system AS dependencies
# Empty for PyPI's CUDA build, which also runs on a CPU. Otherwise one of PyTorch's own indexes,
# such as https://download.pytorch.org/whl/cpu.
ARG TORCH_INDEX=""
COPY --from=requirements /requirements.txt /opt/
RUN grep '^torch' /opt/requirements.txt > /opt/torch.txt \
    && pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} --requirement /opt/torch.txt
# The host's versions of packages that share its databases: "mlflow==3.19.0 optuna==5.1.0".
ARG PINS=""
RUN pip install --requirement /opt/requirements.txt $PINS

FROM dependencies
COPY . /opt/warplab
RUN pip install --no-deps /opt/warplab && pip check
USER 10001:10001
WORKDIR /project
# -g signals the whole process group, as a terminal does, so that a stage under DVC stops too.
# DVC waits for its stage only on SIGINT. SIGTERM would end it, and the container, at once.
STOPSIGNAL SIGINT
ENTRYPOINT ["tini", "-g", "--"]
CMD ["warplab", "--help"]
