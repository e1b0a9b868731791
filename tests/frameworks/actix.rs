//! Locked actix-web handlers, called through a real server.

use actix_web::web::{Data, Path};
use actix_web::{App, HttpServer, Responder, get};
use distlock::{Locker, distributed_lock};
use reqwest::StatusCode;

#[get("/below/{id}")]
#[distributed_lock(key = "coupon:<id>", wait = "0s", locker = locker)]
async fn below(locker: Data<Locker>, id: Path<u32>) -> actix_web::Result<impl Responder> {
    // An actix-web handler need not be `Send`.
    let local = std::rc::Rc::new(*id);
    let is_held = locker.status(format!("coupon:{id}")).await?.is_some();
    Ok(format!("{local} {is_held}"))
}

#[distributed_lock(key = "coupon:<id>", wait = "0s", locker = locker)]
#[get("/above/{id}")]
async fn above(locker: Data<Locker>, id: Path<u32>) -> Result<String, distlock::Error> {
    let is_held = locker.status(format!("coupon:{id}")).await?.is_some();
    Ok(format!("{id} {is_held}"))
}

#[actix_web::test]
async fn a_handler_runs_under_its_lock_and_an_error_hides_the_key() {
    let locker = Locker::connect("memory://").await.unwrap();
    let data = Data::new(locker.clone());
    let app = move || {
        App::new()
            .app_data(data.clone())
            .service(below)
            .service(above)
    };
    let server = HttpServer::new(app).workers(1).bind("127.0.0.1:0").unwrap();
    let address = server.addrs()[0];
    actix_web::rt::spawn(server.disable_signals().run());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let get = async |route| {
        client
            .get(format!("http://{address}/{route}/7"))
            .send()
            .await
            .unwrap()
    };

    for route in ["below", "above"] {
        assert_eq!(get(route).await.text().await.unwrap(), "7 true");
        let _held = locker.lock("coupon:7").await.unwrap();
        let busy = get(route).await;
        assert_eq!(busy.status(), StatusCode::CONFLICT);
        assert_eq!(busy.headers()["retry-after"], "1");
        assert!(!busy.text().await.unwrap().contains("coupon"));
    }
    locker.shutdown().await;
    let down = get("below").await;
    assert_eq!(down.status(), StatusCode::SERVICE_UNAVAILABLE);
    assert!(!down.text().await.unwrap().contains("coupon"));
}
