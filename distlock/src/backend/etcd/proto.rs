//! The messages of etcd's v3 API that a lock needs, with only the fields that it uses.
//!
//! The names and the tags are those of etcd's `rpc.proto` and `kv.proto`. A `oneof` is declared as
//! optional fields, and an enum as an integer, which is the same on the wire.

use prost::Message;
use prost::bytes::Bytes;

/// A request that has exactly one reply.
pub(super) trait Rpc: Message + Clone + 'static {
    const PATH: &'static str;
    type Reply: Message + Default + 'static;
}

macro_rules! rpcs {
    ($($path:literal: $request:ty => $reply:ty,)*) => {
        $(impl Rpc for $request {
            const PATH: &'static str = concat!("/etcdserverpb.", $path);
            type Reply = $reply;
        })*
    };
}

rpcs! {
    "KV/Range": RangeRequest => RangeResponse,
    "KV/Txn": TxnRequest => TxnResponse,
    "Lease/LeaseGrant": LeaseGrantRequest => LeaseResponse,
    "Lease/LeaseTimeToLive": LeaseTimeToLiveRequest => LeaseResponse,
    "Auth/Authenticate": AuthenticateRequest => AuthenticateResponse,
    "Cluster/MemberList": MemberListRequest => MemberListResponse,
    "Maintenance/Status": StatusRequest => StatusResponse,
}

pub(super) const WATCH_PATH: &str = "/etcdserverpb.Watch/Watch";

#[derive(Clone, Copy, Message)]
pub(super) struct ResponseHeader {
    #[prost(uint64, tag = 1)]
    pub(super) cluster_id: u64,
    #[prost(int64, tag = 3)]
    pub(super) revision: i64,
}

#[derive(Clone, Message)]
pub(super) struct KeyValue {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(int64, tag = 2)]
    pub(super) create_revision: i64,
    #[prost(int64, tag = 3)]
    pub(super) mod_revision: i64,
    #[prost(bytes = "bytes", tag = 5)]
    pub(super) value: Bytes,
    #[prost(int64, tag = 6)]
    pub(super) lease: i64,
}

#[derive(Clone, Message)]
pub(super) struct RangeRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) range_end: Bytes,
    #[prost(int64, tag = 3)]
    pub(super) limit: i64,
    #[prost(int64, tag = 4)]
    pub(super) revision: i64,
}

#[derive(Clone, Message)]
pub(super) struct RangeResponse {
    #[prost(message, required, tag = 1)]
    pub(super) header: ResponseHeader,
    #[prost(message, repeated, tag = 2)]
    pub(super) kvs: Vec<KeyValue>,
    #[prost(bool, tag = 3)]
    pub(super) more: bool,
}

#[derive(Clone, Message)]
pub(super) struct PutRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) value: Bytes,
    #[prost(int64, tag = 3)]
    pub(super) lease: i64,
    #[prost(bool, tag = 5)]
    pub(super) ignore_value: bool,
    #[prost(bool, tag = 6)]
    pub(super) ignore_lease: bool,
}

#[derive(Clone, Message)]
pub(super) struct DeleteRangeRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
}

/// Exactly one field is set.
#[derive(Clone, Message)]
pub(super) struct RequestOp {
    #[prost(message, optional, tag = 1)]
    pub(super) range: Option<RangeRequest>,
    #[prost(message, optional, tag = 2)]
    pub(super) put: Option<PutRequest>,
    #[prost(message, optional, tag = 3)]
    pub(super) delete_range: Option<DeleteRangeRequest>,
    #[prost(message, optional, tag = 4)]
    pub(super) txn: Option<TxnRequest>,
}

#[derive(Clone, Message)]
pub(super) struct ResponseOp {
    #[prost(message, optional, tag = 1)]
    pub(super) range: Option<RangeResponse>,
    #[prost(message, optional, tag = 4)]
    pub(super) txn: Option<TxnResponse>,
}

/// A test for equality, which is the default of the field `result`. `target` says which one of the
/// optional fields is set.
#[derive(Clone, Message)]
pub(super) struct Compare {
    #[prost(int32, tag = 2)]
    pub(super) target: i32,
    #[prost(bytes = "bytes", tag = 3)]
    pub(super) key: Bytes,
    #[prost(int64, optional, tag = 5)]
    pub(super) create_revision: Option<i64>,
    #[prost(int64, optional, tag = 6)]
    pub(super) mod_revision: Option<i64>,
    #[prost(int64, optional, tag = 8)]
    pub(super) lease: Option<i64>,
    #[prost(bytes = "bytes", tag = 64)]
    pub(super) range_end: Bytes,
}

pub(super) const TARGET_CREATE: i32 = 1;
pub(super) const TARGET_MOD: i32 = 2;
pub(super) const TARGET_LEASE: i32 = 4;

#[derive(Clone, Message)]
pub(super) struct TxnRequest {
    #[prost(message, repeated, tag = 1)]
    pub(super) compare: Vec<Compare>,
    #[prost(message, repeated, tag = 2)]
    pub(super) success: Vec<RequestOp>,
    #[prost(message, repeated, tag = 3)]
    pub(super) failure: Vec<RequestOp>,
}

#[derive(Clone, Message)]
pub(super) struct TxnResponse {
    #[prost(message, required, tag = 1)]
    pub(super) header: ResponseHeader,
    #[prost(bool, tag = 2)]
    pub(super) succeeded: bool,
    #[prost(message, repeated, tag = 3)]
    pub(super) responses: Vec<ResponseOp>,
}

#[derive(Clone, Message)]
pub(super) struct LeaseGrantRequest {
    #[prost(int64, tag = 1)]
    pub(super) ttl: i64,
}

#[derive(Clone, Message)]
pub(super) struct LeaseTimeToLiveRequest {
    #[prost(int64, tag = 1)]
    pub(super) id: i64,
}

/// `LeaseGrantResponse` and `LeaseTimeToLiveResponse`, which have these fields in common.
#[derive(Clone, Message)]
pub(super) struct LeaseResponse {
    #[prost(int64, tag = 2)]
    pub(super) id: i64,
    /// In seconds. It is -1 for a lease that has ended.
    #[prost(int64, tag = 3)]
    pub(super) ttl: i64,
}

/// Exactly one field is set.
#[derive(Clone, Message)]
pub(super) struct WatchRequest {
    #[prost(message, optional, tag = 1)]
    pub(super) create: Option<WatchCreateRequest>,
    #[prost(message, optional, tag = 2)]
    pub(super) cancel: Option<WatchCancelRequest>,
}

#[derive(Clone, Message)]
pub(super) struct WatchCreateRequest {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) range_end: Bytes,
    #[prost(int32, repeated, tag = 5)]
    pub(super) filters: Vec<i32>,
}

pub(super) const FILTER_NO_PUT: i32 = 0;

#[derive(Clone, Message)]
pub(super) struct WatchCancelRequest {
    #[prost(int64, tag = 1)]
    pub(super) watch_id: i64,
}

#[derive(Clone, Message)]
pub(super) struct WatchResponse {
    #[prost(int64, tag = 2)]
    pub(super) watch_id: i64,
    #[prost(bool, tag = 3)]
    pub(super) created: bool,
    #[prost(bool, tag = 4)]
    pub(super) canceled: bool,
    #[prost(string, tag = 6)]
    pub(super) cancel_reason: String,
    #[prost(message, repeated, tag = 11)]
    pub(super) events: Vec<Event>,
}

#[derive(Clone, Message)]
pub(super) struct Event {
    #[prost(int32, tag = 1)]
    pub(super) kind: i32,
    #[prost(message, required, tag = 2)]
    pub(super) kv: KeyValue,
}

pub(super) const EVENT_DELETE: i32 = 1;

#[derive(Clone, Message)]
pub(super) struct AuthenticateRequest {
    #[prost(string, tag = 1)]
    pub(super) name: String,
    #[prost(string, tag = 2)]
    pub(super) password: String,
}

#[derive(Clone, Message)]
pub(super) struct AuthenticateResponse {
    #[prost(string, tag = 2)]
    pub(super) token: String,
}

#[derive(Clone, Message)]
pub(super) struct MemberListRequest {}

#[derive(Clone, Message)]
pub(super) struct MemberListResponse {
    /// Only their number is used, so they are not decoded.
    #[prost(bytes = "bytes", repeated, tag = 2)]
    pub(super) members: Vec<Bytes>,
}

#[derive(Clone, Message)]
pub(super) struct StatusRequest {}

#[derive(Clone, Message)]
pub(super) struct StatusResponse {
    #[prost(string, tag = 2)]
    pub(super) version: String,
    /// The alarms that are raised.
    #[prost(string, repeated, tag = 8)]
    pub(super) errors: Vec<String>,
}
