"""Asks a domain's matcher about attributes, each written as "name=value"."""


def matches(domain, *pairs):
    attributes = [tuple(pair.encode().split(b"=", 1)) for pair in pairs]
    (plan, subjects, _), _ = domain.match(attributes, None, 1)
    return list(zip(plan.limits, subjects, strict=True))


def names(domain, *pairs):
    return [limit.name for limit, _ in matches(domain, *pairs)]


def buckets(domain, name, values):
    return {subject for value in values for _, subject in matches(domain, f"{name}={value}")}
