//! Locked handlers of actix-web, axum and tonic, and the responses that lock errors become.

mod actix;
mod axum;
mod grpc;
