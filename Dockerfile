# The image that `berth image push` makes: the executable and the libraries that it was linked against, and nothing else.
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package berth && target/release/berth image export /image
# The loader's name depends on the architecture, and builders disagree on how a Dockerfile learns that.
RUN cd /image/berth && ln -s lib/ld-linux-* loader

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65532:65532
ENTRYPOINT ["/berth/loader", "--library-path", "/berth/lib", "/berth/berth"]
