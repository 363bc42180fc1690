from django.urls import include, path

urlpatterns = [path("ops/fanfold/", include("fanfold.django.urls"))]
