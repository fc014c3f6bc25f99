//! The Describe actions, and the filters that each knows.

use super::params::Params;
use super::query::Listing;
use super::shapes;
use super::xml::Xml;
use crate::cloud::instance_types::InstanceType;
use crate::cloud::{ACCOUNT, Attachment, Cloud, Eni, Instance, Outcome, Resource};
use crate::scenario::{SecurityGroup, Subnet};

fn one(value: impl ToString) -> Vec<String> {
    vec![value.to_string()]
}

fn each<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

fn attached<'a, T: ToString>(eni: &'a Eni, field: impl Fn(&'a Attachment) -> T) -> Vec<String> {
    each(eni.attachment.as_ref().map(field))
}

pub fn interfaces(cloud: &Cloud, params: Params) -> Outcome<Xml> {
    Listing::<Eni> {
        resource: Resource::Interface,
        id_parameter: "NetworkInterfaceId",
        set_name: "networkInterfaceSet",
        id: |eni| &eni.id,
        tags: Some(|eni| &eni.tags),
        fields: &[
            ("addresses.private-ip-address", &|eni| each(&eni.addresses)),
            ("attachment.attachment-id", &|eni| attached(eni, |a| &a.id)),
            ("attachment.delete-on-termination", &|eni| attached(eni, |a| a.delete_on_termination)),
            ("attachment.device-index", &|eni| attached(eni, |a| a.device)),
            ("attachment.instance-id", &|eni| attached(eni, |a| &a.instance_id)),
            ("attachment.status", &|eni| attached(eni, Attachment::status)),
            ("availability-zone", &|eni| one(&eni.subnet.zone)),
            ("description", &|eni| one(&eni.description)),
            ("group-id", &|eni| eni.groups.clone()),
            ("interface-type", &|eni| one(eni.kind)),
            ("ipv6-addresses.ipv6-address", &|eni| each(&eni.ipv6.addresses)),
            ("mac-address", &|eni| one(&eni.mac)),
            ("network-interface-id", &|eni| one(&eni.id)),
            ("owner-id", &|_| one(ACCOUNT)),
            ("private-ip-address", &|eni| each(eni.addresses.first())),
            ("status", &|eni| one(eni.status())),
            ("subnet-id", &|eni| one(&eni.subnet.id)),
            ("vpc-id", &|_| one(&cloud.vpc_id)),
        ],
        render: &|eni| shapes::interface(cloud, eni),
    }
    .answer(params, &cloud.faults, cloud.visible_enis())
}

pub fn instances(cloud: &Cloud, params: Params) -> Outcome<Xml> {
    Listing::<Instance> {
        resource: Resource::Instance,
        id_parameter: "InstanceId",
        set_name: "reservationSet",
        id: |instance| &instance.id,
        tags: Some(|instance| &instance.tags),
        fields: &[
            ("availability-zone", &|instance| one(&instance.zone)),
            ("instance-id", &|instance| one(&instance.id)),
            ("instance-state-name", &|_| one("running")),
            ("instance-type", &|instance| one(&instance.limits.name)),
            ("subnet-id", &|instance| each(cloud.primary_of(&instance.id).map(|eni| &eni.subnet.id))),
            ("vpc-id", &|_| one(&cloud.vpc_id)),
        ],
        render: &|instance| shapes::reservation(cloud, instance),
    }
    .answer(params, &cloud.faults, &cloud.instances)
}

pub fn instance_types(cloud: &Cloud, params: Params) -> Outcome<Xml> {
    Listing::<InstanceType> {
        resource: Resource::InstanceType,
        id_parameter: "InstanceType",
        set_name: "instanceTypeSet",
        id: |limits| &limits.name,
        tags: None,
        fields: &[("instance-type", &|limits| one(&limits.name))],
        render: &shapes::instance_type,
    }
    .answer(params, &cloud.faults, &cloud.instance_types)
}

pub fn subnets(cloud: &Cloud, params: Params) -> Outcome<Xml> {
    Listing::<Subnet> {
        resource: Resource::Subnet,
        id_parameter: "SubnetId",
        set_name: "subnetSet",
        id: |subnet| &subnet.id,
        tags: Some(|subnet| &subnet.tags),
        fields: &[
            ("availability-zone", &|subnet| one(&subnet.zone)),
            ("cidr-block", &|subnet| one(subnet.cidr)),
            ("state", &|_| one("available")),
            ("subnet-id", &|subnet| one(&subnet.id)),
            ("vpc-id", &|_| one(&cloud.vpc_id)),
        ],
        render: &|subnet| shapes::subnet(cloud, subnet),
    }
    .answer(params, &cloud.faults, &cloud.subnets)
}

pub fn security_groups(cloud: &Cloud, params: Params) -> Outcome<Xml> {
    Listing::<SecurityGroup> {
        resource: Resource::Group,
        id_parameter: "GroupId",
        set_name: "securityGroupInfo",
        id: |group| &group.id,
        tags: Some(|group| &group.tags),
        fields: &[
            ("group-id", &|group| one(&group.id)),
            ("group-name", &|group| one(shapes::group_name(&group.id))),
            ("vpc-id", &|_| one(&cloud.vpc_id)),
        ],
        render: &|group| shapes::security_group(cloud, group),
    }
    .answer(params, &cloud.faults, &cloud.groups)
}

pub fn vpcs(cloud: &Cloud, params: Params) -> Outcome<Xml> {
    Listing::<Cloud> {
        resource: Resource::Vpc,
        id_parameter: "VpcId",
        set_name: "vpcSet",
        id: |vpc| &vpc.vpc_id,
        tags: Some(|vpc| &vpc.vpc_tags),
        fields: &[
            ("cidr", &|vpc| each(vpc.cidrs.first())),
            ("cidr-block-association.cidr-block", &|vpc| each(&vpc.cidrs)),
            ("state", &|_| one("available")),
            ("vpc-id", &|vpc| one(&vpc.vpc_id)),
        ],
        render: &shapes::vpc,
    }
    .answer(params, &cloud.faults, [cloud])
}
