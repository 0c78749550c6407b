FROM node:26-slim AS build
WORKDIR /opt/leasehold
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY tsconfig.json ./
COPY projections projections
COPY src src
RUN npm run build && npm prune --omit=dev --ignore-scripts

FROM node:26-slim
COPY --from=build /opt/leasehold/package.json /opt/leasehold/
COPY --from=build /opt/leasehold/node_modules /opt/leasehold/node_modules
COPY --from=build /opt/leasehold/dist /opt/leasehold/dist
# The second symlink lets a module anywhere in the container import "leasehold/member".
RUN ln -s /opt/leasehold/dist/bin/leasehold.js /usr/local/bin/leasehold \
    && mkdir /node_modules && ln -s /opt/leasehold /node_modules/leasehold \
    && install -d -o node -g node -m 700 /data
ENV NODE_ENV=production LEASEHOLD_DATA=/data
# The numeric id of the user "node", so that an orchestrator can verify that it is not root.
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["leasehold"]
CMD ["--help"]
