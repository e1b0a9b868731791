//! A locked tonic method, called through a real server.

use std::convert::Infallible;

use distlock::{Locker, distributed_lock};
use tonic::codegen::http::uri::PathAndQuery;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status, client, server};
use tonic_prost::{ProstCodec, prost};
use tower::service_fn;

#[derive(Clone, PartialEq, prost::Message)]
#[prost(prost_path = "prost")]
struct Claim {
    #[prost(string, tag = "1")]
    coupon_id: String,
}

/// A trait like those that tonic generates. Generating a real one would need protoc.
#[tonic::async_trait]
trait Coupons {
    async fn claim(&self, request: Request<Claim>) -> Result<Response<String>, Status>;
}

#[derive(Clone)]
struct Shop {
    locks: Locker,
}

#[tonic::async_trait]
impl Coupons for Shop {
    #[distributed_lock(key = "coupon:<request.get_ref().coupon_id>", wait = "0s", locker = self.locks)]
    async fn claim(&self, request: Request<Claim>) -> Result<Response<String>, Status> {
        let id = request.into_inner().coupon_id;
        let is_held = self.locks.status(format!("coupon:{id}")).await?.is_some();
        Ok(Response::new(format!("{id} {is_held}")))
    }
}

async fn serve(shop: Shop) -> Channel {
    let service = service_fn(move |request| {
        let shop = shop.clone();
        let claim = service_fn(move |request| {
            let shop = shop.clone();
            async move { shop.claim(request).await }
        });
        async {
            let mut grpc = server::Grpc::new(ProstCodec::default());
            Ok::<_, Infallible>(grpc.unary::<_, tonic::body::Body>(claim, request).await)
        }
    });
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    Channel::from_shared(url).unwrap().connect().await.unwrap()
}

#[tokio::test]
async fn a_method_runs_under_its_lock_and_an_error_hides_the_key() {
    let locks = Locker::connect("memory://").await.unwrap();
    let mut grpc = client::Grpc::new(
        serve(Shop {
            locks: locks.clone(),
        })
        .await,
    );
    let mut claim = async |id: &str| {
        grpc.ready().await.unwrap();
        let path = PathAndQuery::from_static("/shop.Coupons/Claim");
        let coupon_id = id.to_owned();
        let call = grpc.unary(
            Request::new(Claim { coupon_id }),
            path,
            ProstCodec::default(),
        );
        call.await.map(Response::<String>::into_inner)
    };
    assert_eq!(claim("7").await.unwrap(), "7 true");

    let _held = locks.lock("coupon:7").await.unwrap();
    let (busy, invalid) = (claim("7").await, claim(&"7".repeat(5000)).await);
    locks.shutdown().await;
    for (outcome, code) in [
        (busy, Code::Aborted),
        (invalid, Code::Internal),
        (claim("8").await, Code::Unavailable),
    ] {
        let status = outcome.unwrap_err();
        assert_eq!(status.code(), code);
        assert!(!status.message().contains("coupon"));
    }
}
