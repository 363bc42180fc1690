"""The dashboard is under the site's own sign-in."""

import pytest
from django.contrib.auth.models import Group, User
from django.test import Client

from fanfold import status
from fanfold.django import urls


def text_of(response):
    return response.getvalue().decode()


@pytest.mark.parametrize("kind", ["sqlite"])
def test_only_staff_get_in_and_only_from_this_site(app, monkeypatch):
    monkeypatch.setattr(urls, "app", app)
    urls._dashboard.cache_clear()
    app.job_row(app.job(name="größe")(lambda ctx: None))
    client, runs = Client(enforce_csrf_checks=True), "/ops/fanfold/api/jobs/größe/trigger"

    def trigger(**headers):
        return client.post(runs, {}, content_type="application/json", headers=headers).status_code

    assert client.get("/ops/fanfold/").url == "/accounts/login/?next=/ops/fanfold/"
    assert trigger() == 302
    client.force_login(User.objects.create(username="customer"))
    assert (client.get("/ops/fanfold/").status_code, trigger()) == (403, 403)
    client.force_login(User.objects.create(username="operator", is_staff=True))
    page = client.get("/ops/fanfold/jobs/größe")
    assert "frame-ancestors 'none'" in page["content-security-policy"]
    assert 'href="/ops/fanfold/static/style.css"' in text_of(page)
    assert client.get("/ops/fanfold/static/style.css").status_code == 200
    assert 'href="/ops/fanfold/jobs"' in text_of(client.get("/ops/fanfold/"))
    assert trigger(origin="https://elsewhere.test") == 403
    assert trigger(origin="http://testserver") == 200
    assert text_of(client.get("/ops/fanfold/api/runs")).count('"größe"') == 1
    assert status.runs(app.store).items[0].triggered_by == "operator"

    Group.objects.create(name=urls.READ_ONLY_GROUP).user_set.add(User.objects.get(is_staff=True))
    assert "operator (read-only)" in text_of(client.get("/ops/fanfold/"))
    assert trigger(origin="http://testserver") == 403
