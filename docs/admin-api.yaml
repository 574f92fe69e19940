openapi: 3.1.0
info:
  title: Ratekeeper admin API
  version: "1"
  description: Accounts, overrides, usage and resets. docs/admin-api.md is the guide.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers:
  - url: http://127.0.0.1:6070
security:
  - token: []
  - {}

paths:
  /api/account_set:
    post:
      operationId: account_set
      summary: Make an account, or change some of its attributes
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [domain, attributes]
              properties:
                domain: {type: string}
                attributes:
                  $ref: "#/components/schemas/Attributes"
                  description: One is the domain's `by`. A null or empty value removes its attribute.
                replace: {type: boolean, default: false, description: Also remove the attributes that are not given.}
            example: {domain: saas, attributes: {"header:x-api-key": k1, org: acme, plan: pro, billing_day: 17}}
      responses:
        "200":
          description: The account as it now is.
          content:
            application/json:
              schema:
                type: object
                required: [account, created, warnings]
                properties:
                  account: {$ref: "#/components/schemas/ListedAccount"}
                  created: {type: boolean, description: The caller had no account before.}
                  warnings: {$ref: "#/components/schemas/Warnings"}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/account_import:
    post:
      operationId: account_import
      summary: Write whole accounts, or none if one is bad
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [records]
              properties:
                records:
                  type: array
                  maxItems: 500
                  items: {type: object}
                  description: Each is a GivenAccount, or a ListedAccount without its `state`.
                dry_run: {type: boolean, default: false}
                billing_days:
                  enum: [warn, list, ignore]
                  default: warn
                  description: >-
                    `warn` adds a warning if records of this call share a counter and differ in their day.
                    `list` gives the days instead, for comparing across calls.
            example:
              records: [{domain: saas, attributes: {"header:x-api-key": k2, org: acme, plan: pro}}]
      responses:
        "200":
          description: They are written or, in a dry run, could be.
          content:
            application/json:
              schema:
                type: object
                required: [imported, without_effect, warnings, ids]
                properties:
                  imported: {type: integer}
                  without_effect: {type: integer, description: Exported records that do not fit these rules or this secret.}
                  warnings: {$ref: "#/components/schemas/Warnings"}
                  ids: {$ref: "#/components/schemas/Ids", description: Each record's id in turn.}
                  billing_days:
                    type: object
                    description: With `list`, the days by limit and owner, as in `{"saas/monthly":{"org=acme":[3,17]}}`.
                    additionalProperties:
                      type: object
                      additionalProperties: {type: array, items: {type: integer}}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/account_list:
    post:
      operationId: account_list
      summary: List a page of accounts
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                domain: {type: string}
                search: {type: string, description: "A whole key, or words that must each be in the domain, the masked name or a NAME=VALUE."}
                cursor: {$ref: "#/components/schemas/Cursor"}
            example: {domain: saas}
      responses:
        "200":
          description: A page, which may be empty.
          content:
            application/json:
              schema:
                type: object
                required: [cursor, accounts]
                properties:
                  cursor: {$ref: "#/components/schemas/Cursor"}
                  accounts: {type: array, items: {$ref: "#/components/schemas/ListedAccount"}}
                  total: {type: integer, description: "The accounts of all domains, whatever the search."}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/check:
    post:
      operationId: check
      summary: Send one request, which counts but takes no slot
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [domain]
              properties:
                domain: {type: string}
                attributes: {$ref: "#/components/schemas/Attributes"}
                cost: {type: integer, minimum: 0, default: 1, description: A cost of 0 only looks.}
            example: {domain: saas, attributes: {"header:x-api-key": k1}, cost: 3}
      responses:
        "200":
          description: The verdict, whether it allows or refuses.
          content:
            application/json:
              schema:
                type: object
                required: [allowed, reason, limit, retry_after, delay, limits]
                properties:
                  allowed: {type: boolean}
                  reason: {type: string, examples: [within_limits, blocked]}
                  limit: {type: [string, "null"], description: The limit that refused or has the least left.}
                  retry_after: {type: number, description: Seconds until a refused request would pass.}
                  delay: {type: number, description: Seconds until an allowed request's turn.}
                  limits: {type: array, items: {$ref: "#/components/schemas/BucketState"}}
                  degraded: {$ref: "#/components/schemas/Degraded"}
                  warnings: {$ref: "#/components/schemas/Notes"}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/usage:
    post:
      operationId: usage
      summary: Read what a page of accounts, or one caller, has used
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [domain]
              properties:
                domain: {type: string}
                attributes: {$ref: "#/components/schemas/Attributes", description: "The domain's `by`, for one caller."}
                ids: {type: array, maxItems: 500, items: {type: string}, description: "Only these accounts, by their `id`."}
                limit: {type: string}
                cursor: {$ref: "#/components/schemas/Cursor"}
            example: {domain: saas}
      responses:
        "200":
          description: A page, which may be empty.
          content:
            application/json:
              schema:
                type: object
                required: [cursor, accounts]
                properties:
                  cursor: {$ref: "#/components/schemas/Cursor"}
                  accounts:
                    type: array
                    items:
                      type: object
                      required: [id, caller, attributes, limits]
                      properties:
                        id: {type: string}
                        caller: {$ref: "#/components/schemas/MaskedName"}
                        attributes: {$ref: "#/components/schemas/Texts"}
                        limits: {type: array, items: {$ref: "#/components/schemas/Usage"}}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/override_set:
    post:
      operationId: override_set
      summary: Give a caller another rate, exempt it or block it
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/NewOverride"}
            example: {domain: saas, attributes: {org: acme}, limit: monthly, rate: 2000000/month, duration: 7d, note: launch}
      responses:
        "200":
          description: The caller's override in each limit concerned.
          content:
            application/json:
              schema:
                type: object
                required: [overrides]
                properties:
                  warnings: {$ref: "#/components/schemas/Notes"}
                  overrides: {type: array, items: {$ref: "#/components/schemas/ListedOverride"}}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/override_import:
    post:
      operationId: override_import
      summary: Write overrides, or none if one is bad
      requestBody:
        required: true
        content:
          application/json:
            schema:
              $ref: "#/components/schemas/Import"
              description: Each record is a NewOverride, or a ListedOverride without its `terms` and `state`.
            example:
              records: [{domain: saas, attributes: {org: acme}, block: true, duration: 1h}]
      responses:
        "200":
          description: They are written or, in a dry run, could be.
          content:
            application/json:
              schema:
                type: object
                required: [imported, without_effect, ended]
                properties:
                  imported: {type: integer}
                  without_effect: {type: integer, description: Exported records that do not fit these rules or this secret.}
                  ended: {type: integer, description: Records that were passed over because their time is up.}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/override_list:
    post:
      operationId: override_list
      summary: List a page of overrides
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                cursor: {$ref: "#/components/schemas/Cursor"}
            example: {}
      responses:
        "200":
          description: A page, which may be empty.
          content:
            application/json:
              schema:
                type: object
                required: [cursor, total, overrides]
                properties:
                  cursor: {$ref: "#/components/schemas/Cursor"}
                  total: {type: integer}
                  overrides: {type: array, items: {$ref: "#/components/schemas/ListedOverride"}}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/override_search:
    post:
      operationId: override_search
      summary: Find overrides, in order of their domain, limit and caller
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                search: {type: string, maxLength: 500, description: "Each word, or its mask, must be in the limit, caller, terms or note."}
                offset: {type: integer, minimum: 0, default: 0}
                count: {type: integer, minimum: 0, maximum: 500, default: 50}
            example: {search: launch}
      responses:
        "200":
          description: The part of them that was asked for.
          content:
            application/json:
              schema:
                type: object
                required: [found, total, overrides]
                properties:
                  found: {type: integer, description: The number that the search finds.}
                  total: {type: integer}
                  overrides: {type: array, items: {$ref: "#/components/schemas/ListedOverride"}}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/inspect:
    post:
      operationId: inspect
      summary: Show what a caller has left, without spending
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Caller"}
            example: {domain: saas, attributes: {"header:x-api-key": k1}}
      responses:
        "200":
          description: Its own buckets, and the shared ones that such a request meets.
          content:
            application/json:
              schema:
                type: object
                required: [limits]
                properties:
                  limits: {type: array, items: {$ref: "#/components/schemas/BucketState"}}
                  access: {$ref: "#/components/schemas/Access"}
                  degraded: {$ref: "#/components/schemas/Degraded"}
                  warnings: {$ref: "#/components/schemas/Notes"}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/reset:
    post:
      operationId: reset
      summary: Clear a caller's counts, slots and bans, or a whole limit's
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [domain]
              properties:
                domain: {type: string}
                attributes: {$ref: "#/components/schemas/Attributes"}
                limit: {type: string}
                everyone: {type: boolean, default: false, description: It needs a limit and no attributes.}
            example: {domain: saas, attributes: {org: acme}, limit: monthly}
      responses:
        "200":
          description: The buckets that were cleared.
          content:
            application/json:
              schema:
                type: object
                required: [limits]
                properties:
                  limits:
                    type: array
                    items:
                      type: object
                      required: [limit, caller]
                      properties:
                        limit: {type: string}
                        caller: {$ref: "#/components/schemas/MaskedName"}
                  warnings: {$ref: "#/components/schemas/Notes"}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/override_remove:
    post:
      operationId: override_remove
      summary: Remove a caller's overrides, or some by id
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                caller: {$ref: "#/components/schemas/Caller"}
                ids: {$ref: "#/components/schemas/Ids"}
                only: {enum: [rate, concurrency, exempt, block], description: Only an override of this kind.}
                until: {type: [string, number], description: "Only the one with this end: ISO 8601, Unix seconds or `never`."}
                all: {type: boolean, default: false, description: "Without this, it is an error to mean several of one caller's overrides in one limit."}
            example: {caller: {domain: saas, attributes: {org: acme}}, only: block}
      responses:
        "200": {$ref: "#/components/responses/Removed"}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/account_remove:
    post:
      operationId: account_remove
      summary: Remove a caller's account, or some by id
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                caller: {$ref: "#/components/schemas/GivenAccount", description: "Its only attribute is the domain's `by`."}
                ids: {$ref: "#/components/schemas/Ids"}
            example: {caller: {domain: saas, attributes: {"header:x-api-key": k1}}}
      responses:
        "200": {$ref: "#/components/responses/Removed"}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/rules:
    post:
      operationId: rules
      summary: List this instance's rules, and the inline limits that any instance has seen
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                search: {type: string, description: Only the limits whose DOMAIN/NAME contains this.}
                domain: {type: string, description: Only the limits of this domain.}
            example: {search: monthly}
      responses:
        "200":
          description: The first 200 rules that are found, and up to 200 inline limits.
          content:
            application/json:
              schema:
                type: object
                required: [version, total, domains, accounts, limits, warnings]
                properties:
                  version: {type: string}
                  total: {type: integer}
                  domains: {type: array, items: {type: string}}
                  accounts: {$ref: "#/components/schemas/Texts", description: "The `by` of each domain that has accounts."}
                  warnings: {type: array, items: {type: string}, description: Why the inline limits may be out of date.}
                  access_total: {type: integer}
                  access:
                    type: array
                    description: The first 200 items of the access lists, whatever the search.
                    items:
                      type: object
                      properties:
                        domain: {type: string}
                        position: {type: integer, description: Counted from 1.}
                        effect: {enum: [allow, deny, exempt]}
                        sources: {type: array, items: {type: string}, description: Its first 20 networks and files.}
                        total: {type: integer}
                  example:
                    type: [object, "null"]
                    description: A body for `check` that meets a limit, if one was found.
                    properties:
                      domain: {type: string}
                      attributes: {$ref: "#/components/schemas/Attributes"}
                  limits:
                    type: array
                    items:
                      type: object
                      required: [domain, limit, terms, per, shadow, inline, last_used]
                      properties:
                        domain: {type: string}
                        limit: {type: string}
                        terms: {type: string}
                        when: {type: string, description: "In words, or empty."}
                        unless: {type: string}
                        cases: {type: integer, description: How many cases may change its terms.}
                        per: {type: array, items: {type: string}}
                        shadow: {type: boolean}
                        inline: {type: boolean, description: "If so, `limit` starts with `(inline) `."}
                        last_used: {type: [number, "null"], description: Unix seconds. It is null for a rule.}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

  /api/doctor:
    post:
      operationId: doctor
      summary: Examine Redis, the instances and the accounts' billing days
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object}
            example: {}
      responses:
        "200":
          description: The findings, each with its fix.
          content:
            application/json:
              schema:
                type: object
                required: [findings]
                properties:
                  findings:
                    type: array
                    items:
                      type: object
                      required: [check, level, finding, fix]
                      properties:
                        check: {type: string}
                        level: {enum: [ok, warning, problem]}
                        finding: {type: string}
                        fix: {type: string}
        "401": {$ref: "#/components/responses/NoToken"}
        default: {$ref: "#/components/responses/Error"}

components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: "The server's --admin-token, which it needs beyond loopback."}

  responses:
    Removed:
      description: The number that were there.
      content:
        application/json:
          schema:
            type: object
            required: [removed]
            properties:
              removed: {type: integer}
    NoToken:
      description: The token is missing or wrong.
      content:
        text/plain:
          schema: {type: string}
    Error:
      description: >
        400: the request is wrong. 403: it is not a POST of JSON, or came from another site.
        404: there is no such domain, limit, bucket or account. 413: it is larger than 1 MiB.
        503: Redis gave no answer, so a change may or may not have been made.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error: {type: string}
              position: {type: integer, description: "The bad record of an import, counted from 0."}

  schemas:
    Attributes:
      description: "An object, or a list of pairs if a name is repeated. Except in `check` and `account_import`, a value may be masked."
      oneOf:
        - type: object
          additionalProperties: {type: [string, number, "null"]}
        - type: array
          items: {type: array, items: {type: [string, number]}, minItems: 2, maxItems: 2}
    Texts: {type: object, additionalProperties: {type: string}}
    Cursor: {type: integer, minimum: 0, description: "Send an answer's cursor back, until it is 0."}
    Ids: {type: array, maxItems: 500, items: {type: string, pattern: "^[0-9a-f]{32}$"}}
    MaskedName: {type: string, examples: ["header:x-api-key=#9f2c41d0"]}
    State: {type: string, description: "It is `active`, or else says why the record has no effect."}
    Warnings: {type: array, items: {type: string}, description: Names and values that may be misspelt or disagree. They are stored all the same.}
    Notes: {type: array, items: {type: string}, description: "What may surprise, such as an attribute that no limit reads."}
    Degraded: {type: boolean, description: The shared Redis has not judged all of this.}
    Access: {enum: [deny, exempt, null], description: What the access list says of the caller's address.}
    OverrideKind: {enum: [rate, exempt, block, null]}
    Import:
      type: object
      additionalProperties: false
      required: [records]
      properties:
        records: {type: array, maxItems: 500, items: {type: object}}
        dry_run: {type: boolean, default: false}
    Caller:
      type: object
      additionalProperties: false
      required: [domain]
      properties:
        domain: {type: string}
        attributes: {$ref: "#/components/schemas/Attributes"}
        limit: {type: string}
    GivenAccount:
      type: object
      additionalProperties: false
      required: [domain, attributes]
      properties:
        domain: {type: string}
        attributes: {$ref: "#/components/schemas/Attributes"}
    ListedAccount:
      type: object
      required: [id, domain, scope, caller, attributes, subjects, state]
      properties:
        id: {type: string}
        domain: {type: string}
        scope: {type: string, description: It is opaque. An import needs it.}
        caller: {$ref: "#/components/schemas/MaskedName"}
        attributes: {$ref: "#/components/schemas/Texts"}
        subjects: {$ref: "#/components/schemas/Texts", description: They are opaque. An import needs them.}
        state: {$ref: "#/components/schemas/State"}
    NewOverride:
      description: It has exactly one of rate, concurrency, exempt and block.
      type: object
      additionalProperties: false
      required: [domain]
      properties:
        domain: {type: string}
        attributes: {$ref: "#/components/schemas/Attributes"}
        limit: {type: string, description: A rate needs it if several limits fit.}
        rate: {type: string, maxLength: 80, examples: [1000/m]}
        burst: {type: integer}
        concurrency: {type: integer}
        exempt: {type: boolean}
        block: {type: boolean}
        duration: {type: string, examples: [2h]}
        until: {type: [string, number], description: ISO 8601 or Unix seconds.}
        note: {type: string, maxLength: 500}
    ListedOverride:
      type: object
      required: [id, domain, limit, caller, terms, state]
      properties:
        id: {type: string}
        domain: {type: string}
        limit: {type: string}
        scope: {type: [string, "null"], description: It is opaque. An import needs it.}
        caller: {$ref: "#/components/schemas/MaskedName"}
        rate: {type: [string, "null"]}
        burst: {type: [integer, "null"]}
        concurrency: {type: [integer, "null"]}
        exempt: {type: [boolean, "null"]}
        block: {type: [boolean, "null"]}
        until: {type: [number, "null"], description: Unix seconds.}
        note: {type: [string, "null"]}
        then: {type: [array, "null"], items: {type: object}, description: The older terms that return when these end.}
        terms: {type: string, description: All the terms in words.}
        state: {$ref: "#/components/schemas/State"}
    BucketState:
      description: Times are in seconds.
      type: object
      required: [limit, caller, terms, used, remaining, size, reset_after, retry_after, banned_for, banned_as, slots_held, override, shadow]
      properties:
        limit: {type: string}
        caller: {$ref: "#/components/schemas/MaskedName"}
        terms: {type: string}
        rate: {type: [string, "null"], description: "These three are the terms in force, or under a block or an exemption the limit's own."}
        burst: {type: [number, "null"]}
        concurrency: {type: [integer, "null"]}
        own: {type: boolean, description: "In `inspect`, it is false for a shared bucket that the caller only meets."}
        access: {$ref: "#/components/schemas/Access"}
        degraded: {$ref: "#/components/schemas/Degraded"}
        used: {type: [number, "null"], description: "The amounts are null for an exempt caller, and if the count is unknown."}
        remaining: {type: [number, "null"]}
        size: {type: [number, "null"]}
        reset_after: {type: number}
        retry_after: {type: [number, "null"]}
        banned_for: {type: [number, "null"]}
        banned_as: {enum: [banned, paused, banned or paused, null]}
        slots_held: {type: [integer, "null"]}
        override: {$ref: "#/components/schemas/OverrideKind"}
        shadow: {type: boolean}
    Usage:
      description: >
        Amounts are in the rule's units, and times in seconds. The amounts are null if the count is
        unknown or the caller is exempt. Under a block only `remaining` is given, as 0.
      type: object
      required: [name, per, used, remaining, limit, reset_after, resets_at, period, decimals, banned_for, shadow, override, unknown]
      properties:
        name: {type: string}
        per: {type: array, items: {type: string}, description: Accounts that agree in these share the count.}
        used: {type: [number, "null"], description: It may be above the limit.}
        remaining: {type: [number, "null"], minimum: 0}
        limit: {type: [number, "null"]}
        reset_after: {type: [number, "null"], description: Until a fixed window ends or nothing is used.}
        resets_at: {type: [integer, "null"], description: The same in Unix seconds.}
        period: {type: [number, "null"], description: It is 0 for a concurrency limit.}
        decimals: {type: [integer, "null"]}
        banned_for: {type: [number, "null"]}
        shadow: {type: [boolean, "null"]}
        override: {$ref: "#/components/schemas/OverrideKind"}
        unknown: {type: [string, "null"], description: "Why the count cannot be found, and what to do."}
