# From the repository's root: docker build -f deploy/Dockerfile -t eadrm .
FROM python:3.15-slim AS build
COPY pyproject.toml README.md /source/
COPY eadrm_dist /source/eadrm_dist
# pip compiles bytecode, without which every start would take seconds longer.
RUN python -m venv /opt/eadrm && /opt/eadrm/bin/pip install --no-cache-dir "/source[cloud,excel,plot]"

FROM python:3.15-slim
COPY --from=build /opt/eadrm /opt/eadrm
RUN useradd --create-home --uid 10001 eadrm
ENV PATH=/opt/eadrm/bin:$PATH
USER 10001
WORKDIR /home/eadrm
CMD ["eadrm", "--help"]
