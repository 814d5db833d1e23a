# From the repository root: docker build -f docker/Dockerfile -t figleaf .
FROM python:3.14-slim AS build
RUN python -m venv --without-pip /opt/figleaf
WORKDIR /source
COPY . .
RUN pip --python /opt/figleaf/bin/python install --no-cache-dir -c requirements.lock .
# Remove the libraries' test suites.
RUN cd /opt/figleaf/lib/python3.14/site-packages \
    && find matplotlib numba numpy scipy sklearn -type d -name tests -prune -exec rm -r {} +

FROM python:3.14-slim
ENV PATH=/opt/figleaf/bin:$PATH \
    FIGLEAF_HOME=/var/lib/figleaf \
    NUMBA_CACHE_DIR=/var/cache/figleaf \
    PYTHONUNBUFFERED=1
# A volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --home-dir "$FIGLEAF_HOME" figleaf \
    && install -d -m 700 -o figleaf -g figleaf "$FIGLEAF_HOME" "$FIGLEAF_HOME/storage" "$NUMBA_CACHE_DIR"
COPY --from=build /opt/figleaf /opt/figleaf
COPY docker/setup.sh /opt/figleaf/setup.sh
USER 10001
# Compile the numba kernels into the cache. A worker recompiles them on another kind of CPU.
RUN python -c "from figleaf.tasks.moderation_worker import load_kernels; load_kernels()"
EXPOSE 8000
CMD ["figleaf", "serve", "--host", "0.0.0.0"]
