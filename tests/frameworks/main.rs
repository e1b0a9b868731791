//! Locked handlers of actix-web and tonic, over real sockets. axum's are in tests/faults.

mod actix;
mod grpc;
